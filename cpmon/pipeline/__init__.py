"""From events to answers: a monitor's tracks, and the plugins that run on them."""
