"""Reading DICOM files: the header, compressed frames and the display transform."""
