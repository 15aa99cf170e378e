from pathlib import Path

from gridsight.kernels.plugins import Layer, register, require


@register
class Mirror(Layer):
    source = Path(__file__).with_suffix(".cuh")

    gain: float = 1.0

    def shapes(self, picture):
        require(len(picture) == 4, "its input must have four axes")
        return [picture]

    def twin(self, picture):
        return [self.gain * picture[..., ::-1]]
