"""The fitted model: what it holds, how it predicts, and how it is changed and stored."""
