"""python -m warp_rnnt run COMMAND: our losses and `fuse`, in a toolkit that is run by command.

To *switch* a toolkit is to replace its loss with ours, and to fuse each model that it builds.

command.py     starts the command with startup/ on its PYTHONPATH, and waits for it
startup/       has the sitecustomize.py that every Python under the command then imports
switches.py    what that replaces in each toolkit, as the toolkit is imported
schedulers.py  passes PYTHONPATH on to Slurm's and Grid Engine's jobs
report.py      says what was switched, or why nothing was
"""
