from edge_uq.safe_csv import csv_line as csv_line
