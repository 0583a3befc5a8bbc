"""Where labelled data keeps things: its label files, its class names and its images."""

import mmap
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, cached_property, partial
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote_plus

import attrs

from stepcell.datasets.accounting import used
from stepcell.datasets.imaging.listing import (
    Folder,
    is_image_name,
    list_folders,
    list_images,
    natural_key,
    walk,
)
from stepcell.datasets.split_names import label_files, split_in, split_of
from stepcell.datasets.text import read_lines
from stepcell.runtime.errors import InputError
from stepcell.runtime.io.written import folded

IMAGE_FOLDER = re.compile(r"(jpe?g|png)?_?(images?|imgs?|photos|pictures)", re.I)
CLASS_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
_DEPTH = 4  # how many folders down label files are looked for
_UPLOAD_PREFIX = re.compile(r"(?!20\d\d[01]\d[0-3]\d)[0-9a-f]{8}-")  # Label Studio's, and not a date
_DOWNLOAD_PREFIX = re.compile(r"\A[0-9a-f]{8}__")  # on the copies that it exports


@attrs.frozen(slots=False)
class Search:
    """Where labels are looked for, and for what. All formats share one walk of the folder."""

    source: Path
    keypoints: bool = False
    classes: Sequence[str] | None = None  # names for the class numbers of a format that has none

    def files(self, *suffixes: str, depth: int = _DEPTH) -> list[Path]:
        """The files with these endings at most `depth` folders down, or the file that `source` is."""
        if not self.source.is_dir():
            return [self.source] if self.source.name.lower().endswith(suffixes) else []
        return _ending_in(suffixes, (folder for folder in self._folders if folder.depth <= depth))

    def splits(self, files: Sequence[Path], looks_right: Callable[[Path], bool]) -> dict[str, Path]:
        """The `files` that look right, for a format with a file for each split: by split, or by path if two clash."""
        files = label_files(files, looks_right)
        names = [split_in(file.stem) or split_of(file.parent, self.root, file.stem) for file in files]
        if len(set(names)) < len(names):
            names = [file.relative_to(self.root).with_suffix("").as_posix() for file in files]
        return dict(zip(names, files, strict=True))

    def groups(self, files: Iterable[Path], looks_right: Callable[[Path], bool]) -> dict[str, list[Path]]:
        """The `files` by split, for a format with a file for each image: all in a folder where one looks right."""
        folders = defaultdict(list)
        found: dict[str, list[Path]] = defaultdict(list)
        for file in files:
            folders[file.parent].append(file)
        for folder, within in folders.items():
            if any(map(looks_right, within)):
                found[split_of(folder, self.root)] += within
        return dict(found)

    @property
    def root(self) -> Path:
        return self.source if self.source.is_dir() else self.source.parent

    @cached_property
    def _folders(self) -> list[Folder]:
        """The walk, without the images: there may be millions, and each format looks through the rest."""
        return [
            attrs.evolve(folder, files=[name for name in folder.files if not is_image_name(name)])
            for folder in walk(self.source, _DEPTH)
        ]


def find_files(folder: Path, suffix: str, depth: int = _DEPTH) -> list[Path]:
    """The files with this suffix at most `depth` folders down, without hidden ones and those of runs."""
    return _ending_in((suffix,), walk(folder, depth))


def _ending_in(suffixes: tuple[str, ...], folders: Iterable[Folder]) -> list[Path]:
    found = []
    for folder in folders:
        if folder.error and folder.depth == 0:  # The report of unused files names any other.
            raise folder.error
        names = (name for name in folder.files if name[0] != "." and name.lower().endswith(suffixes))
        found += [folder.path / name for name in sorted(names, key=natural_key)]
    return found


def head(file: Path, size: int = 1 << 14, strip: bool = True) -> str:
    """The start of a file, good enough to tell its format: a wrong encoding is named when it is read."""
    try:
        with file.open("rb") as stream:
            text = stream.read(size).replace(b"\0", b"").decode("utf-8-sig", "ignore")
    except OSError:
        return ""
    return re.sub(r"\r\n?", "\n", text.strip() if strip else text)


def mentions(file: Path, pattern: bytes) -> bool:
    """Whether the pattern is anywhere in the file, which is not loaded for that."""
    try:
        with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as text:
            return re.search(pattern, text) is not None
    except (OSError, ValueError):  # unreadable or empty
        return False


def class_names(folder: Path) -> tuple[str, ...] | None:
    """The names in the folder's `classes.txt`, `obj.names` or their like, if it has such a file."""
    return next((read_names(folder / name) for name in CLASS_FILES if (folder / name).is_file()), None)


def read_names(file: Path) -> tuple[str, ...]:
    """Class names, one to a line."""
    used([file])
    names = tuple(line for _, line in read_lines(file))
    if not names:
        raise InputError(f"{file}: is empty. List the classes, one to a line, or remove it.")
    if len(set(names)) < len(names):
        raise InputError(f"{file}: has {max(names, key=names.count)!r} twice. Rename one.")
    return names


def images_of_list(path: Path, names: Sequence[str], split: str = "") -> list[str]:
    """`locate_images` for a file that names a whole split's images, in the usual folders around it."""
    here = path.absolute().parent
    root = here.parent if re.search("annot|label|json", here.name, re.I) else here
    splits = dict.fromkeys([split or split_in(path.stem) or "", path.stem.rpartition("_")[2], here.name, ""])
    folders = [
        base / inner / split for split in splits for base in (here, here.parent) for inner in ("", "images")
    ]
    return locate_images(path, names, folders, root)


def images_of_files(source: Path, labels: Sequence[Path], declared: Sequence[str], root: Path) -> list[str]:
    """The image of each label file: that of the file's name, else the `declared` one, which goes stale.

    Images get deleted without their label files, so a minority may be missing. Each of those is "".
    """
    near = {folder: images_near(folder.absolute()) for folder in {file.parent for file in labels}}
    names = []
    for file, name in zip(labels, declared, strict=True):
        choices = near[file.parent].get(file.stem, [])
        alike = (choice for choice in choices if choice.name == name.rpartition("/")[2])
        names.append(str(next(alike, choices[0])) if choices else name)
    root = root.absolute()
    top = root.parent if "annot" in root.name.lower() else root
    return locate_images(source, names, [root], top, may_lack=(len(names) - 1) // 2)


def images_near(folder: Path) -> dict[str, list[Path]]:
    """By stem, the images in `folder`, or else in its counterpart: images/train for annotations/train."""
    choices = (
        sibling / folder.relative_to(up)
        for up in (folder, *folder.parents[:3])
        if up in (folder, folder.parent) or re.search("annot|label|xml|json", up.name, re.I)
        for sibling in list_folders(up.parent)
        if IMAGE_FOLDER.fullmatch(sibling.name)
    )
    images = list_images(folder, recursive=False)
    while not images and (choice := next(choices, None)):
        images = list_images(choice, recursive=False) if choice.is_dir() else []
    by_stem = defaultdict(list)
    for image in images:
        by_stem[image.stem].append(image)
    return by_stem


def locate_images(
    source: Path, names: Sequence[str], folders: Sequence[Path], root: Path, may_lack: int = 0
) -> list[str]:
    """The file of each image that `source` names, or "" for up to `may_lack` that are missing.

    Names are tried in the likeliest of `folders`. A Windows or stale path is then looked for anywhere under
    `root` by its base name, and by as many of its parent folders as it takes to make that unique. There,
    letter case, the storage of accents and URL encoding do not matter, and an image's suffix may be missing.
    Last, a name that Label Studio has given is matched with the one that it was made from.
    """
    names = [name.strip().replace("\\", "/") for name in names]
    probes = names[:: len(names) // 50 + 1]

    def hits(folder: Path) -> tuple[int, int]:
        whole = sum(_is_file(f"{folder}/{name}") for name in probes)
        return whole, sum(_is_file(f"{folder}/{name.rpartition('/')[2]}") for name in probes)

    home = max(folders, key=hits)
    files = [name if name.startswith("/") else f"{home}/{name}" for name in names]
    # Outputs are named after these paths, and ".." would lead them out of their folder.
    files = [os.path.realpath(file) if "/../" in file and "\0" not in file else file for file in files]
    lost = [i for i, file in enumerate(files) if not _is_file(file)]
    by_name = _files_by_name(root) if lost else {}
    by_upload_name = cache(partial(_by_upload_name, by_name))
    missing: list[str] = []
    taken: dict[str, str] = {}
    for i in lost:
        candidates = by_name.get(name := base_name(names[i]), [])
        if not candidates and (prefix := _UPLOAD_PREFIX.match(name)):
            candidates = by_upload_name().get(_upload_name(name[prefix.end() :]), [])
        found = _closest(names[i], candidates, home)
        if not found:
            missing.append(names[i])
            files[i] = ""
        elif len(found) > 1 or taken.setdefault(found[0], names[i]) != names[i]:
            rivals = " or ".join(found[:2]) if len(found) > 1 else f"the same file as {taken[found[0]]!r}"
            raise InputError(f"{source}: the image {names[i]!r} could be {rivals}. Correct its path.")
        else:
            files[i] = found[0]
    if len(missing) > may_lack:
        raise InputError(
            f"{source}: {len(missing)} of its {len(names)} images are not under {root}, such as "
            f"{missing[0]!r}. Put them there, or take them out of the labels."
        )
    return files


def _is_file(path: str) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 - a Path for each of 100,000 names costs seconds


def _files_by_name(root: Path) -> dict[str, list[str]]:
    found, seen = defaultdict(list), set[str]()
    for folder in walk(root, skip=seen, hidden=True):  # Label Studio keeps its uploads below ~/.local.
        seen.add(folder.real)
        for name in folder.files:
            own = base_name(name)
            keys = (
                {own, own.rpartition(".")[0], _DOWNLOAD_PREFIX.sub("", own)} if is_image_name(name) else {own}
            )
            for key in keys:
                found[key].append(f"{folder.path}/{name}")
    return found


def _by_upload_name(by_name: Mapping[str, list[str]]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = defaultdict(list)
    for name, files in by_name.items():
        found[_upload_name(name)] += files
    return found


def _upload_name(name: str) -> str:
    """A file's name as Label Studio stores it."""
    return re.sub(r"[^-\w.]", "", name.replace(" ", "_"))


def base_name(path: str) -> str:
    """The last name of a path or URL, in the form in which two spellings of it are equal."""
    return _parts(path)[0]


def _parts(path: str) -> list[str]:
    """A path's names from its end, in the form in which two spellings of it are equal."""
    path = path.partition("?d=")[2] or path  # Label Studio's local files
    path = path.partition("?")[0] if "://" in path else path
    return folded(unquote_plus(path)).replace("\\", "/").split("/")[::-1]


def _closest(name: str, candidates: list[str], home: Path) -> list[str]:
    """The candidates that share the longest ending with `name`; of those, the ones in the split's folder."""
    parts = _parts(name)[1:]

    def rank(file: str) -> tuple[int, bool]:
        alike = map(str.__eq__, parts, _parts(file)[1:])
        return sum(takewhile(bool, alike)), file.startswith(f"{home}/")

    best = max(map(rank, candidates), default=None)
    return sorted(file for file in candidates if rank(file) == best)
