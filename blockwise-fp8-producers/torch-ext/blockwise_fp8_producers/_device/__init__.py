"""The device code of the linear layers. Each kernel takes a frozen config as its last parameter, `V`."""
