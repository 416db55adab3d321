"""`judgeloop init`: a folder to start from. A template's file may be a link to one in recipes/."""
