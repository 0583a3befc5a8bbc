"""Reading a split of a set of pairs: its folders, or its files' own names, become clips."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import attrs

from stepcell.datasets.accounting import set_aside, used
from stepcell.datasets.imaging.images import file_of, image_size, list_files, list_folders, list_images, pages
from stepcell.datasets.imaging.video.container import is_video_name
from stepcell.datasets.paired.clips import (
    Clip,
    clips_that_fit,
    look_unrelated,
    readable_clips,
    refuse,
    videos_apart,
    with_stacks_expanded,
)
from stepcell.datasets.paired.folders import FolderSearch, Sides, refuse_namesakes
from stepcell.datasets.paired.matching import (
    Pair,
    by_folder,
    match,
    match_folders,
    match_within,
    unpaired,
)
from stepcell.datasets.paired.names import role
from stepcell.datasets.paired.parts import Part
from stepcell.datasets.paired.photographs import photographs, warn_of_lookalike_pairs
from stepcell.datasets.text import read_lines
from stepcell.runtime.errors import InputError

log = logging.getLogger(__name__)


@attrs.frozen(kw_only=True)
class Layout(FolderSearch):
    """What to look for in a set, and how to read it."""

    skip_bad: bool = False
    bit_depth: int | None = None

    def read(self, part: Part, *, stills: bool = False, strict: bool = False) -> list[Clip]:
        """The sound clips of a split.

        Args:
            part: The split's folders or list.
            stills: Take each image alone, even for video.
            strict: It is an error if `input_dir` or `target_dir` is not there.
        """
        set_aside(filter(None, [self.mask_pool]))
        searched = part.root.is_dir() and not self._takes_all
        found = list(self.search(part.root, part.folders)) if searched else []
        if strict:
            self.require_named(part.root, found)
        if part.inner:
            found = [Sides(s.targets / part.inner, s.partners and s.partners / part.inner) for s in found]
        clips = [clip for sides in found for clip in self._pair(sides)] if found else self._plain(part)
        if part.listing:
            clips = self._listed(clips, part.listing)
        clips = self._readable(clips, stills or not self.video)
        if len(clips) == 1 and not found and len({image_size(file) for file in clips[0].targets}) > 1:
            clips = clips[0].frames()  # images of several sizes are no clip
        if not (clips := clips_that_fit(clips, self.scale, self.skip_bad)):
            raise InputError(f"{part.root}: holds no usable images. Check the path and the folders' names.")
        if look_unrelated(clips):
            log.warning(
                "Inputs such as %s do not resemble their targets. If these are no pairs, give `--target_dir .`",
                clips[0].inputs[0],
            )
        if found:
            partners = f", paired with {found[0].partners}" if clips[0].inputs or clips[0].masks else ""
            more = f" (and {len(found) - 1} more like it)" if len(found) > 1 else ""
            log.info("Targets: %s%s%s.", found[0].targets, partners, more)
        elif clips[0].inputs or clips[0].masks:
            log.info("Targets: such as %s, paired with %s.", clips[0].targets[0], clips[0].files[-1])
        return clips

    def files_of(self, part: Part) -> list[Path]:
        """All the files of a split, unread. Those that a list names are not told from the others."""
        files = [file for folder in part.folders or [part.root] for file in self.files_in(folder)]
        if part.inner:
            return [file for file in files if file.relative_to(part.root).parts[1:2] == (part.inner,)]
        return files

    def files_in(self, folder: Path) -> list[Path]:
        """The files below `folder` that may be targets or partners."""
        files = self.listed(folder)
        if self.mask_pool and files:
            pool, root = self.mask_pool.resolve(), folder.resolve()
            if pool.is_relative_to(root):
                return [file for file in files if not file.is_relative_to(folder / pool.relative_to(root))]
        return files

    @property
    def _takes_all(self) -> bool:
        return self.target_dir is not None and not Path(self.target_dir).parts

    def _readable(self, clips: Sequence[Clip], stills: bool) -> list[Clip]:
        if stills:
            clips = [frame for clip in clips for frame in clip.frames()]
        clips = [piece for clip in clips for piece in videos_apart(clip)]
        if self.targets_only:
            clips = [Clip(targets) for targets in dict.fromkeys(clip.targets for clip in clips)]
        clips = with_stacks_expanded(
            readable_clips(clips, self.skip_bad, self.bit_depth), pages, self.skip_bad
        )
        return [frame for clip in clips for frame in clip.frames()] if stills else clips

    def _pair(self, sides: Sides) -> list[Clip]:
        files = self.listed(sides.targets, recursive=False) if sides.loose else self.files_in(sides.targets)
        others = self.files_in(sides.partners) if sides.partners else []
        if sides.partners is None or self.targets_only:
            used(others)
            return self._unpaired(files, sides.targets)
        used(files + others)  # those without a partner are named as faults
        targets, partners = by_folder(files, sides.targets), by_folder(others, sides.partners)
        if self.video or self.masks:
            are_frames = self.video and not any(is_video_name(file.name) for file in files + others)
            found = [
                match(targets.get(name, []), partners.get(name, []), in_order=are_frames)
                for name in targets | partners
            ]
            refuse([fault for _, faults in found for fault in faults], self.skip_bad)
            return self._clips([pair for pairs, _ in found for pair in pairs.items()])
        pairs = list(match_folders(targets, partners))
        refuse(unpaired(files, others, pairs), self.skip_bad)
        places = {file: place for place, file in enumerate(files)}
        return self._clips(sorted(pairs, key=lambda pair: places[pair[0]]))

    def _clips(self, pairs: Sequence[Pair]) -> list[Clip]:
        """A clip for each folder of targets."""
        folders: dict[Path, list[Pair]] = {}
        for pair in pairs:
            folders.setdefault(pair[0].parent, []).append(pair)
        sides = (zip(*group, strict=True) for group in folders.values())
        return [Clip(first, masks=second) if self.masks else Clip(first, second) for first, second in sides]

    def _unpaired(self, files: Sequence[Path], root: Path) -> list[Clip]:
        used(files)
        return [Clip(tuple(group)) for group in by_folder(photographs(files, root), root).values()]

    def _plain(self, part: Part) -> list[Clip]:
        """The clips where no folder says what it holds: all images are targets, unless their names pair them."""
        if part.root.is_file():
            if is_video_name(part.root.name) and not self.video:
                raise InputError(f"{part.root}: is a video. Only the video jobs of `editing` train on those.")
            return [Clip((part.root,))]
        roots = part.folders or [part.root]
        if not self._takes_all:
            # The frames of two clips have the same names anyway.
            listed = partial(list_files, wanted=is_video_name) if self.video else list_images
            for folders in (roots[:2], *map(list_folders, roots)):
                refuse_namesakes([folder for folder in folders if role(folder.name) != "mask"], listed)
        files = self.files_of(part)
        if self._takes_all or not (found := match_within(files, "mask" if self.masks else "input")):
            if not (self._takes_all or self.video or self.masks):
                warn_of_lookalike_pairs(files)
            return self._unpaired(files, part.root)
        pairs, faults = found
        refuse(faults, self.skip_bad)
        used([file for pair in pairs for file in pair])
        return self._clips(pairs)

    def _listed(self, clips: Sequence[Clip], listing: Path) -> list[Clip]:
        """The clips that a Vimeo90K list names, one `00001/0001` a line."""
        used([listing])
        known = {file_of(clip.targets[0]).parts[-3:-1]: clip for clip in clips}
        lines = [(number, line, Path(line.replace("\\", "/")).parts) for number, line in read_lines(listing)]
        if not lines:
            raise InputError(f"{listing}: lists no clips. Fill it, or remove it.")
        faults = [
            f"{listing}, line {n}: there is no clip {line}." for n, line, key in lines if key not in known
        ]
        refuse(faults, self.skip_bad)
        return [known[key] for *_, key in lines if key in known]
