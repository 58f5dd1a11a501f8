"""The names of the data's labels, for a model that needs them to be built."""

from paceline.base.errors import InputError
from paceline.config.data import DataConfig


def find_classes(config: DataConfig) -> list[str]:
    try:
        if config.kind == "image":
            from paceline.data.image.scan import class_names, numbered_classes

            names = class_names(config) or numbered_classes(config)
        else:
            from paceline.data.text.labels import text_classes

            names = text_classes(config)
    except InputError as error:
        raise InputError(f"{error}\nWithout the training data, name the classes in data.classes.") from None
    if len(names) < 2:
        found = f"only the class {names[0]!r}" if names else "no classes"
        raise InputError(f"the training data has {found}; check its labels")
    return names
