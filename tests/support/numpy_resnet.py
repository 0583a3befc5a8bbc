"""ResNet v1.5 (He et al. 2016) in NumPy."""

from numpy_layers import max_pool, relu

BLOCKS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3)}


def _added(w, x, y, stride):
    return relu(y + (x if x.shape == y.shape else w["shortcut"].conv_bn(x, stride)))


def basic(w, x, stride=1):
    y = relu(w["branch.0"].conv_bn(x, stride))
    return _added(w, x, w["branch.1"].conv_bn(y), stride)


def bottleneck(w, x, stride=1):
    y = relu(w["branch.1"].conv_bn(relu(w["branch.0"].conv_bn(x)), stride))
    return _added(w, x, w["branch.2"].conv_bn(y), stride)


def resnet(w, x, depth=18, stages=4):
    """The output of each stage."""
    x, outputs = max_pool(relu(w["stem"].conv_bn(x, 2)), 3, 2, 1), []
    for stage, count in enumerate(BLOCKS[depth][:stages]):
        for i in range(count):
            x = (basic if depth < 50 else bottleneck)(w["stages", stage, i], x, 2 if stage and not i else 1)
        outputs.append(x)
    return outputs
