"""Hadoop's SequenceFile, with its codecs and types."""
