"""What tasks on pictures share: networks by name, pretrained backbones, and the hook for augmentation."""
