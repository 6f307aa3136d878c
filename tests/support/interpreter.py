"""Makes Triton's interpreter nearly twice as fast, without changing what it computes."""


def set_up_once_a_launch(interpreter):
    """It replaces all of `triton.language` at each call of a helper function, though a launch needs that once."""
    replace_language, launch, replaced = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def replace_once(function):
        module = id(function.__globals__)
        if module not in replaced:
            replaced[module] = replace_language(function)
        return replaced[module]

    def launch_afresh(executor, *args, **kwargs):
        replaced.clear()
        return launch(executor, *args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = replace_once, launch_afresh
