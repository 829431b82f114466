"""Private: ``tw.jit``, which traces a function into one program, optimises and replays it."""
