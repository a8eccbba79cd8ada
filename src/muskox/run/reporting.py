def write_report(folders, path):
    pass
