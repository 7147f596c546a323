"""Reading, capturing and writing video through PyAV."""
