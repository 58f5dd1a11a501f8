"""The one place that picks a kind. Only that one is imported, since each needs other libraries."""

from paceline.config.data import DataConfig
from paceline.data.base_kind import Kind


def kind_of(config: DataConfig) -> Kind:
    if config.kind == "image":
        from paceline.data.image.kind import ImageKind

        return ImageKind(config)
    if config.kind == "table":
        from paceline.data.table.kind import TableKind

        return TableKind(config)
    if config.has_text_fields:
        from paceline.data.text.fields_kind import TextFieldsKind

        return TextFieldsKind(config)
    from paceline.data.text.kind import TextKind

    return TextKind(config)
