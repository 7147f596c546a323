"""The default network: mobile encoder, global attention, and a restoration decoder that guides the mask."""
