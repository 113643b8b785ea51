"""Turns a file into text and images, on the machine that has it.

anydoc reads office files, `email` mail, selectolax HTML, PDFium PDF, and Pillow images. Two parts are ours,
since the libraries for them lose values. In the place of the HTML writer, html-to-markdown misplaced cells in
5 of 49 pages, and mending that took more code than it saved. In the place of the PDF layout, liteparse
misread 29 of 78 files. See "Documents" in docs/internals/testing.md.
"""
