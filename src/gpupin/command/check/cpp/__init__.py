"""The rules for C++ and CUDA, which need no compiler.

The passes run in this order. `lexing` blanks comments and reads directives, and `units` links includes. `macros`
expands the project's macros, and `outline` finds the functions. `program` resolves names, `actions` lists what each
function does to devices, and `bindings` finds what Python can call. `graph` follows unguarded calls, `problems`
applies the rules, and `guarding` writes the fixes.
"""
