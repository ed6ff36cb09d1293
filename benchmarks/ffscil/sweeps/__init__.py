"""Many runs: experiments and tuning."""
