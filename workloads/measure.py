"""Measured input for the python workload: parsing, compiling, diffing and serializing."""
import argparse
import ast
import collections
import difflib
import fractions
import inspect
import io
import pickle
import pprint
import re
import tokenize
import zlib

source = inspect.getsource(argparse)
digest = 0
for _ in range(3):
    unparsed = ast.unparse(ast.parse(source))
    compile(unparsed, "argparse", "exec")
    tokens = [token.string for token in tokenize.generate_tokens(io.StringIO(source).readline)]
    diff = list(difflib.unified_diff(source.splitlines(), unparsed.splitlines()))
    words = pickle.loads(pickle.dumps(collections.Counter(re.findall(r"\w+", source))))
    total = sum(fractions.Fraction(1, n) for n in range(1, 2000))
    digest = zlib.crc32(pprint.pformat((tokens, diff, words, total)).encode(), digest)
print(digest)
