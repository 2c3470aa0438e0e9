import pytest
import torch

from depthguard.detectors.fusion import pixel_training
from depthguard.detectors.fusion.patches import PatchBasis
from depthguard.detectors.fusion.pixel_network import PixelNetwork
from depthguard.numerics.rng import Rng


def rng():
    return torch.Generator().manual_seed(0)


@pytest.mark.parametrize(("size", "tiles"), [((32, 32), 1), ((28, 63), 1), ((70, 100), 6)])
def test_folding_the_batch_norms_changes_no_output(size, tiles):
    x = torch.rand(4, 3, *size, generator=rng())
    basis = PatchBasis.fit([x])
    inputs = (x, basis, basis.analyse(x - 0.5))
    network = PixelNetwork.draw(48, 10, 7, rng())

    norms = network.batch_norms()
    for norm in norms:
        torch.nn.init.normal_(norm.bias, generator=rng())
    network(*inputs, norms)
    before = network(*inputs, [norm.eval() for norm in norms])
    network.absorb(norms)

    assert before[0].shape == (4, tiles, 10)
    torch.testing.assert_close(network(*inputs), before, atol=1e-4, rtol=1e-4)


def test_tiles_are_the_squares_of_the_image():
    levels = torch.randint(256, (2, 3, 70, 100), generator=rng())
    tiles = pixel_training._cut(levels / 255)

    assert tiles.shape == (12, 3, 32, 32)
    assert torch.equal(tiles[11], levels[1, :, 32:64, 64:96].byte())


def test_a_withheld_family_stays_out_of_the_network_s_examples():
    tiles = torch.randint(256, (20, 3, 16, 16), generator=rng()).byte()
    cpu = torch.device("cpu")

    def kinds(withheld):
        batches = [pixel_training._batch(tiles, None, Rng((step,), cpu), withheld, cpu) for step in range(15)]
        return {pixel_training.KINDS[kind] for _, found, _ in batches for kind in found}

    assert kinds(frozenset()) - kinds(frozenset({"flow", "smooth"})) == {"flow", "smooth"}
