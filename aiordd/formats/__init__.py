"""Input formats, output formats and the committer."""

from aiordd.formats.input import FileInputFormat, FileSplit, InputFormat
from aiordd.formats.output import OutputFormat
from aiordd.formats.text import TextInputFormat
from aiordd.fs.file_errors import FileChangedError, FileFormatError, UnfinishedOutputError
from aiordd.fs.filesystems import File

__all__ = [
    "File",
    "FileChangedError",
    "FileFormatError",
    "FileInputFormat",
    "FileSplit",
    "InputFormat",
    "OutputFormat",
    "TextInputFormat",
    "UnfinishedOutputError",
]
