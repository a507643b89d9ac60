"""What a task means, said once for the estimators, the command and the explanations."""
