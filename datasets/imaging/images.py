"""The one image reader, writer and lister of all tasks: what the modules beside it offer to the rest."""

from stepcell.datasets.imaging.listing import (
    SUFFIXES,
    is_data_folder,
    is_image_name,
    list_files,
    list_folders,
    list_images,
    list_media,
    natural_key,
    require_images,
)
from stepcell.datasets.imaging.picture import MAX_PIXELS, Frame, Page, Picture, Source, file_of
from stepcell.datasets.imaging.reading import image_size, pages, picture_of, read_image, read_picture
from stepcell.datasets.imaging.verifying import (
    VERIFY_BYTES,
    VERIFY_FILES,
    find_faults,
    readable_images,
    verify_images,
)
from stepcell.datasets.imaging.writing import write_picture, write_stack

__all__ = [
    "MAX_PIXELS", "SUFFIXES", "VERIFY_BYTES", "VERIFY_FILES",
    "Frame", "Page", "Picture", "Source", "file_of", "find_faults", "image_size",
    "is_data_folder", "is_image_name", "list_files", "list_folders", "list_images", "list_media",
    "natural_key", "pages", "picture_of", "read_image", "read_picture", "readable_images", "require_images",
    "verify_images", "write_picture", "write_stack",
]  # fmt: skip
