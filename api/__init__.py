"""What a user can do, as functions. The commands in `cli` only parse, call these and print.

    submit     submit, dry_run             check      check
    resume     resume                      score      score
    control    RunningJob, stop, scale     evaluate   evaluate, report
    status     status, list_runs           export     export, report
    results    metrics, samples, verify,   doctor     propose, try_nodes
               report
    logs       logs                        dashboard  push
    compare    compare

They take a `Config` from `config.load.load_config`, or a `Run` from `Run.open`. They return data
and raise the errors of `config.errors`. They never print, exit, fork or handle signals, so they
are safe in a notebook. Warnings and progress go to the logger `slurmrl.api`.

Import each function from its module. This file imports none of them, so that `status` need not
load what `submit` uses.
"""
