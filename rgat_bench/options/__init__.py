"""What every option is made of: a setting that is a flag and a keyword, a name, or an object."""
