"""The names that a script of `run_in_subprocess` can use without importing them. It also starts the fallback audit."""

# ruff: noqa: F401, F403

import os
import subprocess
import sys
from pathlib import Path

import neonlite
import numpy as np
from neonlite.graph.tensor import F32, I8, I32, U8

from support.fallback_audit import install_audit
from support.harness import *
from support.models import *
from support.net import *
from support.subprocesses import *

install_audit()
