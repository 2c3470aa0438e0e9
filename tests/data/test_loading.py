"""Arrays, Datasets and DataLoaders."""

import gc
import io
import weakref

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from depthguard.data.imageset import ImageSet
from depthguard.data.loading import (
    open_adversarial,
    open_images,
    stream_batches,
    with_ids,
    with_labels,
)
from depthguard.data.splits import shuffled, with_sources
from depthguard.errors import DepthguardError, DepthguardWarning
from depthguard.models.classifier import for_shape

BYTES = np.random.default_rng(0).integers(0, 256, (5, 6, 8, 3), np.uint8)
FLOATS = torch.from_numpy(BYTES).permute(0, 3, 1, 2) / 255
LABELS = [3, 1, 4, 1, 5]
PICTURES = [Image.fromarray(image) for image in BYTES]


def stream_images(data, classifier):
    return (batch.pixels for batch in stream_batches(data, for_shape(classifier, FLOATS.shape[1:])))


class Items(Dataset):
    def __init__(self, items):
        self.items = list(items)

    def __len__(self):
        return len(self.items)

    def __getitem__(self, row):
        return self.items[row]


class Stream(IterableDataset):
    def __iter__(self):
        return zip(FLOATS, LABELS, strict=True)


UNLABELLED = {
    "uint8 array": BYTES,
    "uint8 tensor": torch.from_numpy(BYTES),
    "float tensor": FLOATS.clone().requires_grad_(),
    "float64 array": FLOATS.double().numpy(),
    "big-endian": FLOATS.numpy().astype(">f4"),
    "negative strides": BYTES[..., ::-1].copy()[..., ::-1],
    "reversed rows": BYTES[::-1].copy()[::-1],
    "read-only": np.frombuffer(BYTES.tobytes(), np.uint8).reshape(BYTES.shape),
    "float, channels last": FLOATS.permute(0, 2, 3, 1),
    "uint8, channels first": BYTES.transpose(0, 3, 1, 2),
    "uint16 array": BYTES.astype(np.uint16) * 257,
    "uint16 tensor": torch.from_numpy(BYTES.astype(np.uint16) * 256),
    "list of arrays": list(BYTES),
    "list of tensors": list(FLOATS),
    "list of pictures": PICTURES,
}
FORMS = {name: (x, None) for name, x in UNLABELLED.items()}
FORMS |= {f"{name} and labels": ((x, LABELS), LABELS) for name, x in UNLABELLED.items()}
FORMS |= {
    "column of float labels": ((BYTES, np.array(LABELS, float)[:, None]), LABELS),
    "one-hot labels": ((BYTES, np.eye(10)[LABELS]), LABELS),
    "smoothed labels": ((BYTES, 0.9 * torch.eye(10)[LABELS] + 0.01), LABELS),
    "labels that are withheld": ((BYTES, [-1] * 5), None),
    "list of pairs": (list(zip(PICTURES, LABELS, strict=True)), LABELS),
    "list of one-hot pairs": (list(zip(BYTES, np.eye(10)[LABELS], strict=True)), LABELS),
    "list of dicts": (
        [{"id": 0, "photo": x, "Label": y} for x, y in zip(PICTURES, LABELS, strict=True)],
        LABELS,
    ),
    "dict of columns": ({"x": BYTES, "y": LABELS}, LABELS),
    "loader of dicts": (DataLoader([{"img": x, "y": y} for x, y in Stream()], 2), LABELS),
    "loader that does not collate": (DataLoader(Stream(), 2, collate_fn=list), LABELS),
    "dataset": (TensorDataset(FLOATS, torch.tensor(LABELS)), LABELS),
    "dataset of one tensor": (TensorDataset(FLOATS), None),
    "dataset of arrays": (Items(BYTES), None),
    "dataset of pictures": (Items(zip(PICTURES, LABELS, strict=True)), LABELS),
    "iterable dataset": (Stream(), LABELS),
    "loader": (DataLoader(Stream(), 2), LABELS),
    "loader of arrays": (DataLoader(Items(BYTES), 2), None),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_images(small, form):
    (data, labels), classifier = FORMS[form], small()
    images = open_images(data, classifier)
    assert torch.equal(images.load(), FLOATS)
    assert torch.equal(images[torch.tensor([4, 0])].load(), FLOATS[[4, 0]])
    assert (None if images.labels is None else images.y.tolist()) == labels
    assert torch.equal(torch.cat(list(stream_images(data, classifier))), FLOATS)


def test_two_images_are_not_a_pair(small, tmp_path):
    paths = [tmp_path / "a.png", str(tmp_path / "b.png")]
    for picture, path in zip(PICTURES, paths, strict=False):
        picture.save(path)
    for two in (list(BYTES[:2]), tuple(FLOATS[:2]), PICTURES[:2], paths):
        assert torch.equal(open_images(two, small()).load(), FLOATS[:2])
    assert open_images((paths, [7, 2]), small()).y.tolist() == [7, 2]


def test_grey_bytes_need_no_channel_axis(small):
    for data in (BYTES[..., 0], list(BYTES[..., 0]), Items(BYTES[..., 0])):
        assert torch.equal(open_images(data, small(channels=1)).load(), FLOATS[:, :1])


def test_mixed_sizes_need_the_models_size(small):
    data = ([BYTES[0], BYTES[1, :5, :5]], [0, 1])
    assert open_images(data, small(size=4, resize="crop")).load().shape == (2, 3, 4, 4)
    with pytest.raises(DepthguardError, match="differ in size"):
        open_images(data, small())


def test_rounding_past_the_range_is_clamped_in_a_copy(small):
    x = torch.tensor([-3e-8, 1 + 2e-7]).repeat(1, 3, 6, 4)
    assert open_images(x, small()).load().unique().tolist() == [0, 1]
    assert x.min() < 0


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (FLOATS * 255, "divide 0–255 values by 255"),
        (FLOATS - 0.5, "before normalisation"),
        (torch.cat([FLOATS, FLOATS[:1] * torch.nan]), "NaN"),
        (FLOATS[0], "batch axis"),
        (BYTES[0], "batch axis"),
        (BYTES.transpose(0, 1, 3, 2) / 255, "channel"),
        (BYTES.astype(int), "int64"),
        (FLOATS[:, :2], "channel"),
        (BYTES[:0], "no images"),
        ([], "no images"),
        (Items([]), "no images"),
        (DataLoader(Items([])), "no images"),
        ([{"left": PICTURES[0], "right": PICTURES[1]}], "'left', 'right'.*call it 'image'"),
        ((BYTES, np.eye(10)[LABELS] + np.eye(10)[0]), "multi-label"),
        ((BYTES, [[1], [2, 3], [], [], []]), "differ in length"),
        (None, "NoneType"),
        ("nowhere.npz", "does not exist"),
        ((BYTES, LABELS[:4]), "one class index for each"),
        ((BYTES, np.eye(5)), "one class index for each"),
        ((BYTES, list("abcde")), "not class indices"),
        ((BYTES, [0, 1, 2, 3, -1]), "not class indices"),
        ((BYTES, [0, 1, 2, 3, 0.5]), "not class indices"),
        ((BYTES, [0, 1, 2, 3, np.nan]), "not class indices"),
        ((BYTES, [0, 1, 2, 3, 10]), "label 10"),
    ],
)
def test_bad_input_gets_one_line(small, data, cause):
    with pytest.raises(DepthguardError, match=cause) as caught:
        open_images(data, small()).load()
    assert "\n" not in str(caught.value)


def test_datasets_leave_the_global_random_stream_alone(small):
    classifier, before = small(), torch.get_rng_state()
    open_images(Stream(), classifier)
    list(stream_images(Items(BYTES), classifier))
    assert torch.equal(torch.get_rng_state(), before)


def test_predictions_stand_in_for_labels(small):
    classifier = small()
    labelled = with_labels(open_images(BYTES, classifier), classifier)
    assert torch.equal(labelled.y, classifier.model(FLOATS).argmax(1))


def test_an_attacks_file_gives_its_successful_rows(small, tmp_path):
    classifier = small()
    np.savez(tmp_path / "a.npz", x=BYTES, y=LABELS, success=[False, True, True, False, False])
    images = open_adversarial(tmp_path / "a.npz", classifier)
    assert torch.equal(images.load(), FLOATS[1:3])
    assert images.y.tolist() == LABELS[1:3]
    assert len(open_images(tmp_path / "a.npz", classifier)) == 5
    with pytest.raises(DepthguardError, match="'success' has shape"):
        open_adversarial({"x": BYTES, "success": [True]}, classifier)


def test_joined_sets_keep_their_rows():
    joined = ImageSet.join([ImageSet.of(FLOATS)[3:], ImageSet.of(FLOATS)[:2]])
    assert torch.equal(joined[torch.tensor([2, 0, 3])].load(), FLOATS[[0, 3, 1]])


def test_shuffling_drops_copies_and_ignores_the_order_given():
    once, twice = (with_ids(ImageSet.of(x)) for x in (FLOATS, torch.cat([FLOATS.flip(0), FLOATS])))
    assert torch.equal(shuffled(once, 0).load(), shuffled(twice, 0).load())
    assert not torch.equal(shuffled(once, 0).ids, shuffled(once, 1).ids)


def test_attacked_images_are_traced_to_their_source():
    clean = with_ids(ImageSet.of(FLOATS[:4]))
    traced = with_sources(ImageSet.of((FLOATS[[2, 0, 4]] + 0.03).clamp(0, 1)), clean).ids
    assert traced[:2].tolist() == clean.ids[[2, 0]].tolist()
    assert traced[2] not in clean.ids


def test_a_split_traces_even_strong_changes(small, digits):
    clean = with_ids(open_images(digits[0][:200], small(channels=1)))
    x = clean.load()
    signs = torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).sign()
    traced = with_sources(ImageSet.of((x + 0.3 * signs).clamp(0, 1)), clean, always=True)
    assert torch.equal(traced.ids, clean.ids)


def test_a_loader_of_paths_gives_every_file(small, tmp_path):
    paths = [str(tmp_path / f"{row}.png") for row in range(len(PICTURES))]
    for picture, path in zip(PICTURES, paths, strict=True):
        picture.save(path)

    assert torch.equal(torch.cat(list(stream_images(DataLoader(paths, 3), small()))), FLOATS)
    assert torch.equal(open_images(DataLoader(paths, 3), small()).load(), FLOATS)


def test_a_stream_is_read_only_as_far_as_it_is_used(small):
    class Endless(IterableDataset):
        taken = 0

        def __iter__(self):
            while True:
                self.taken += 1
                yield PICTURES[0]

    stream = Endless()
    batch = next(stream_images(stream, small()))
    assert len(batch) == stream.taken


def test_a_datasets_bad_first_image_shows_before_its_labels_are_gathered(small):
    class Normalised(Items):
        def __getitem__(self, row):
            assert row == 0
            return FLOATS[row] - 0.5, LABELS[row]

    with pytest.raises(DepthguardError, match="before normalisation"):
        open_images(Normalised(LABELS), small())


def test_a_datasets_pictures_of_mixed_sizes_need_a_size(small):
    pictures = Items([PICTURES[0], PICTURES[1].resize((20, 20))])
    for options in ({}, {"resize": "stretch"}):
        with pytest.raises(DepthguardError, match=r"differ in size.*--size"):
            open_images(pictures, small(**options)).load()


def test_one_picture_and_two_pairs(small):
    assert torch.equal(open_images(PICTURES[0], small()).load(), FLOATS[:1])
    assert open_images((PICTURES[0], 7), small()).y.tolist() == [7]
    for images in (PICTURES, BYTES, FLOATS):
        opened = open_images([(images[0], 7), (images[1], 2)], small())
        assert torch.equal(opened.load(), FLOATS[:2])
        assert opened.y.tolist() == [7, 2]


def test_labels_may_be_class_names(small):
    pairs = [(PICTURES[0], "Dog"), (PICTURES[1], "cat")]
    assert open_images(pairs, small(2, classes=["cat", "dog"])).y.tolist() == [1, 0]


def test_many_bands_may_be_at_either_end(small):
    x = torch.rand(2, 13, 6, 8)
    for data in (x, x.permute(0, 2, 3, 1), list(x.permute(0, 2, 3, 1))):
        assert torch.equal(open_images(data, small(channels=13)).load(), x)


def test_deep_arrays_take_the_sensors_range(small):
    x = np.random.default_rng(0).integers(0, 4096, BYTES.shape, np.uint16)
    assert np.allclose(open_images(x, small(bits=12)).load().permute(0, 2, 3, 1), x / 4095, atol=1e-7)
    with pytest.warns(DepthguardWarning, match="--bits 12"):
        open_images(x, small())
    with pytest.raises(DepthguardError, match="does not fit in 10 bits"):
        open_images(x, small(bits=10))


def test_a_loader_is_read_once_and_not_held(small):
    x = torch.cat([torch.rand(20, 3, 6, 8), FLOATS])
    batches = []

    def remember(rows):
        assert sum(batch() is not None for batch in batches) <= 3
        batch = torch.stack(rows)
        batches.append(weakref.ref(batch))
        return batch

    images = open_images(DataLoader(x, 2, collate_fn=remember), small())
    gc.collect()
    assert [batch() for batch in batches] == [None] * 13
    order = torch.randperm(len(x))
    assert torch.equal(images[order].load(), x[order])


@pytest.fixture
def hugging_face():
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(img=datasets.Image(), fine_label=datasets.ClassLabel(num_classes=10))
    return datasets.Dataset.from_dict({"img": PICTURES, "fine_label": LABELS}, features)


def test_hugging_face_datasets(small, hugging_face, tmp_path):
    import datasets

    hugging_face.to_parquet(tmp_path / "test.parquet", batch_size=2)
    forms = [
        hugging_face,
        hugging_face[:5],
        (hugging_face["img"], hugging_face["fine_label"]),
        hugging_face.with_format("torch"),
        hugging_face.with_format("numpy"),
        hugging_face.cast_column("img", datasets.Image(decode=False)),
        hugging_face.to_iterable_dataset(),
        DataLoader(hugging_face.with_format("torch"), 2),
        tmp_path / "test.parquet",
    ]
    classifier = for_shape(small(), (3, 6, 8))
    for data in forms:
        images = open_images(data, classifier)
        assert torch.equal(images.load(), FLOATS)
        assert images.y.tolist() == LABELS
        assert torch.equal(torch.cat([batch.pixels for batch in stream_batches(data, classifier)]), FLOATS)

    with pytest.raises(DepthguardError, match=r"'train', 'test'.*splits, choose one"):
        open_images(datasets.DatasetDict(train=hugging_face, test=hugging_face), classifier)


def test_parquet_of_bytes_or_paths(small, tmp_path):
    arrow = pytest.importorskip("pyarrow")
    parquet = pytest.importorskip("pyarrow.parquet")
    path = tmp_path / "a.parquet"
    content = io.BytesIO()
    PICTURES[0].save(content, "PNG")
    PICTURES[0].save(tmp_path / "a.png")

    for columns in ({"png": [content.getvalue()]}, {"path": ["a.png"]}):
        parquet.write_table(arrow.table(columns), path)
        images = open_images(path, small())
        assert torch.equal(images.load(), FLOATS[:1])
        assert images.labels is None

    faults = {
        r"a.parquet\[1\]: it is empty": {"image": [content.getvalue(), None]},
        "holds list": {"image": [[1, 2]]},
        "columns 'input', 'score'": {"input": ["a.png"], "score": [1.0]},
    }
    for cause, columns in faults.items():
        parquet.write_table(arrow.table(columns), path)
        with pytest.raises(DepthguardError, match=cause):
            open_images(path, small()).load()

    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(DepthguardError, match="as Parquet"):
        open_images(path, small())
