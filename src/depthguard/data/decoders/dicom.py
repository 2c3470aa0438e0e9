"""DICOM, through pydicom. The stored values are read: no rescaling and no window is applied."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import repeat
from typing import Any, BinaryIO

from depthguard.data.decoders.frames import Frame, Raster, Size
from depthguard.errors import DepthguardError, first_line, import_extra

_META_GROUP = 2


def open_dicom(file: BinaryIO) -> "DicomDecoder":
    pydicom = import_extra("pydicom", "dicom")

    # pydicom would inflate such a file whole, before its size is known.
    file.seek(0)
    pydicom.filereader.read_preamble(file, force=False)
    meta = pydicom.filereader.read_dataset(
        file, False, True, stop_when=lambda tag, *_: tag.group != _META_GROUP
    )
    if meta.get("TransferSyntaxUID") == pydicom.uid.DeflatedExplicitVRLittleEndian:
        raise DepthguardError("it is deflated DICOM; save it with another transfer syntax")

    file.seek(0)
    dataset = pydicom.dcmread(file)
    if "Rows" not in dataset:
        raise DepthguardError("it is a DICOM file that holds no image")

    return DicomDecoder(dataset)


@dataclass(frozen=True)
class DicomDecoder:
    dataset: Any

    def sizes(self) -> Iterator[Size]:
        return repeat((self.dataset.Columns, self.dataset.Rows), int(self.dataset.get("NumberOfFrames") or 1))

    def frames(self) -> Iterator[Frame]:
        pixels = import_extra("pydicom.pixels", "dicom")
        photometric = self.dataset.PhotometricInterpretation

        syntax = self.dataset.file_meta.TransferSyntaxUID
        if not pixels.get_decoder(syntax).is_available:
            raise DepthguardError(f"pydicom has no plug-in for {syntax.name}; install pylibjpeg[all]")

        for values in self._decoded(pixels):
            if photometric == "PALETTE COLOR":
                colours = pixels.apply_color_lut(values, self.dataset)[..., :3]
                yield Raster.of(colours, 8 * colours.itemsize)
            else:
                bits = self.dataset.get("BitsStored", 8 * values.itemsize)
                yield Raster.of(values, bits, white_is_zero=photometric == "MONOCHROME1")

    def _decoded(self, pixels: Any) -> Iterator[Any]:
        try:
            yield from pixels.iter_pixels(self.dataset)
        except (RuntimeError, ValueError) as error:
            syntax = self.dataset.file_meta.TransferSyntaxUID
            if not syntax.is_compressed:
                raise

            raise DepthguardError(
                f"pydicom's plug-ins cannot decode this {syntax.name} of {self.dataset.BitsStored} bits "
                f"({first_line(error).rstrip(':')[:80]}); install pylibjpeg[all], or save it uncompressed"
            ) from error
