"""File systems that are reached through fsspec: object stores, web servers and HDFS."""
