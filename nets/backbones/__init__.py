"""Networks that give features at several strides."""

# What the weights expect: RGB in [0, 1], less this mean, over this deviation.
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
