"""Folders of pictures, by class or with masks, for tasks of your own."""
