"""A recipe as one job on Hugging Face Jobs.

launcher      the checks, the upload and the job
requirements  what the job installs, against what the user's graders import
archive       the files that it gets
bootstrap     its command
"""
