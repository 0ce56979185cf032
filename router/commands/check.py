"""Check that a model's chat template gives exact tokens, turn by turn."""

from router.options import ModelOptions

Options = ModelOptions


def run(options: ModelOptions) -> int:
    from router.model import load_model
    from sessions.prompts.check import check_template

    model = load_model(options.model, chat_template=options.chat_template, reply_format=options.reply_format)
    report = check_template(model.renderer)
    print(*report.lines, model.reply_format.warning or f"Reply format: {model.reply_format.name}.", sep="\n")
    return 0 if report.exact else 1
