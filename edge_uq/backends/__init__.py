"""Back ends run one network on one image. Nothing above them asks which is running."""
