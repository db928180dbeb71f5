"""The commands of dispatch_job. They parse, call `api` and print, and never import torch."""
