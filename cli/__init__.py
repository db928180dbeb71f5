"""The commands of dispatch_job. They parse, call and print, and never import torch."""
