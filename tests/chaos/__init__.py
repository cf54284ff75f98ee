"""The seeded chaos test: under any mix of accidents, no work is lost and nothing is left running.

A seed draws a few jobs and faults, and runs them on real parts: the command line, the engine, sshd and the agents.
It uses only the public interface, so it runs on older releases too. It fixes what happens and in which order, but not
the exact moments, so a failure that needs a narrow race may take a few reruns.

    plan.py       what a seed draws             scenario.py   the course of one seed
    faults.py     each accident                 checks.py     the promises
    pools.py      the machines that it breaks   clients.py    the user's commands
    train.py      the jobs' script              witness.py    what the ranks really did
    clock.c       a node's own wall clock       loss.py       what a terminated node excuses
    seeds.py      running seeds                 __main__.py   one seed's set-up, in namespaces of its own
"""
