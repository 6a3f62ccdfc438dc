"""The CPU's back end: loops over time, compiled by LLVM after JAX has differentiated them.

XLA dispatches each operation of a loop by itself, which costs far more than a small matrix does. Here
a run of JAX equations becomes one function, which XLA calls through its foreign function interface.

| File | Job |
|---|---|
| `call` | Which equations are taken, and the JAX primitive that stands for them |
| `interpreter` | From equations to rules; `scan`, `while` and `cond` |
| `elementwise`, `special`, `shapes`, `sums` | The rules, which take a `rules.Call`: a table from primitives to code |
| `expansions` | Primitives that are written in terms of others |
| `arrays`, `workspace`, `memory` | Small arrays as scalars, larger ones as loops over memory |
| `scalars`, `code` | Arithmetic that folds constants, and the LLVM text that it leaves |
| `members`, `lanes`, `threads` | One program for many particles: its primitive, its vector lanes, and the cores |
| `deferred` | A call that is traced and compiled only if it runs |
| `ffi` | Machine code, and XLA's way of calling it |
"""
