"""From the user's files to tokenised rows, in an order that a resumed run can repeat.

locations    paths, patterns and Hub datasets  -> files. `hub` finds a dataset's subset and split
formats      a file                            -> records: columns by name. `harbor_tasks` makes one of a task
prompts      a record                          -> messages, task, reference, images and other fields
messages     OpenAI's or ShareGPT's turns      -> messages. `tools` reads calls and schemas
instructions a row's other columns             -> its system message and the chat template's variables
examples     a supervised record               -> messages that end with an answer
rendering    a prompt                          -> what the chat template must be given to show all of it
assistant_turns  an example                    -> each answer's tokens, and those before it
image_cells  a row's images                    -> files, which `pixels` makes plain
tokenising   those                             -> a table, which `cache` writes once and memory-maps
dataset      the sources' tables               -> rows by index, in the order that `mixing` gives
"""

from judgeloop_store.data.dataset import Dataset, Row, load_data, load_sources

__all__ = ["Dataset", "Row", "load_data", "load_sources"]
