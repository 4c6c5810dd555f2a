"""From events to answers: a monitor's parts, the plugins that run on them, and the transaction around both."""
