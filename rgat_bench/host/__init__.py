"""The machine and the process that a job runs in: hardware, memory, installed code, isolation."""
