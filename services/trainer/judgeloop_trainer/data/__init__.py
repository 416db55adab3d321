"""From the user's files to tokenised rows, in an order that a resumed run can repeat.

locations   paths, patterns and Hub datasets  -> files
formats     a file                            -> records: columns by name
prompts     a record                          -> messages, task, reference and other fields
cache       those, tokenised                  -> an Arrow file that is written once and memory-mapped
dataset     the sources' Arrow files          -> rows by index, and each epoch's order
"""

from judgeloop_trainer.data.dataset import Dataset, Row, load_data, load_sources

__all__ = ["Dataset", "Row", "load_data", "load_sources"]
