"""What follows the store: the copy in S3, the trackers and the history's picture."""
