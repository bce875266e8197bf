cd /tmp/tmpqu6rmsy7/f06032d && python3 train.py 0.4842 --clip=1.0 --fast=true
