"""What the devices that run one program need of each other, in one process or in several."""
