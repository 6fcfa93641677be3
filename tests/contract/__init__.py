"""One suite for both modes on every back end. With ``--gpu`` it runs unchanged on a real GPU."""
