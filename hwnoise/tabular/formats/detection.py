"""Identification of a file's format from its first bytes, or else from its suffix."""

import re

from hwnoise.core.errors import InputError

HEAD_BYTES = 8192
_SIGNATURES = {
    "MATLAB 7.3": rb"MATLAB 7\.3|MATLAB.{506}\x89HDF",
    "MATLAB": rb"MATLAB 5\.0",
    "HDF5": rb"(.{512}|.{1024}|.{2048}|.{4096})?\x89HDF\r\n",
    "netCDF": rb"CDF[\x01\x02]",
    "NPY": rb"\x93NUMPY",
    "TDMS": rb"TDSm",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "XLS": rb"\xd0\xcf\x11\xe0",
    "waveform": rb".{0,50}WAVEDESC|(\x0f\x0f|\xf0\xf0):WFM#|:WFM[PO]\w*:.*:CURVE? #|AG(01|03|10).{2,3}\0",
}
_SUFFIXES = {
    "XLSX": ".xlsx .xlsm",
    "XLS": ".xls",
    "NPZ": ".npz",
    "NPY": ".npy",
    "HDF5": ".h5 .hdf5 .hdf .nc",
    "MATLAB": ".mat",
    "TDMS": ".tdms",
    "TIFF": ".tif .tiff",
    "waveform": ".trc .wfm .isf .bin",
}
_UNSUPPORTED_SIGNATURES = {
    "a Parquet file": rb"PAR1",
    "an Arrow or Feather file": rb"ARROW1|FEA1",
    "an SQLite database": rb"SQLite format 3",
    "a Python pickle": rb"\x80[\x02-\x05]",
    "an Origin project": rb"CPYU?A ",
    "an OpenDocument spreadsheet": rb"PK.{28}mimetypeapplication/vnd\.oasis",
    "a ZIP archive": rb"PK\x03\x04",
    "a compressed archive other than gzip": rb"7z\xbc\xaf|Rar!\x1a|\xfd7zXZ|\x28\xb5\x2f\xfd|BZh\d1AY",
    "a PNG image": rb"\x89PNG",
    "a JPEG image": rb"\xff\xd8\xff",
    "a FITS image": rb"SIMPLE  =",
    "a RIFF file (WAV or AVI)": rb"RIFF.{4}(WAVE|AVI )",
    "a PDF document": rb"%PDF-",
    "an HDF4 file": rb"\x0e\x03\x13\x01",
    "a 64-bit netCDF (CDF-5) file": rb"CDF\x05",
    "a TDMS index without data": rb"TDSh",
    "a Git LFS pointer without data": rb"version https://git-lfs",
    "an XML or HTML document": rb"(\xef\xbb\xbf)?\s*<(\?xml|!DOCTYPE|html)",
    "a JSON document": rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"|\s*\[\s*\[',
}


def detect_format(head: bytes, suffix: str) -> str:
    """Return the name of the format of a file that starts with `head`, or "text". Reject known others."""

    def match_signature(signatures: dict[str, bytes]) -> str | None:
        return next((name for name, regex in signatures.items() if re.match(regex, head, re.DOTALL)), None)

    if name := match_signature(_SIGNATURES):
        return name
    name = next((name for name, suffixes in _SUFFIXES.items() if suffix in suffixes.split()), "text")
    if head.startswith(b"PK\x03\x04") and name in ("XLSX", "XLS", "NPZ"):
        return "NPZ" if name == "NPZ" else "XLSX"
    # A Rohde & Schwarz waveform starts with XML.
    if name != "waveform" and (description := match_signature(_UNSUPPORTED_SIGNATURES)):
        raise InputError(f"it is {description}, which is not supported; save its data as CSV, NPZ or HDF5")
    # LabVIEW and several instruments give tab-separated text the suffix .xls.
    if name == "XLS" and b"\t" in head and (b"\0" not in head or head.startswith(b"\xff\xfe")):
        return "text"
    return name
