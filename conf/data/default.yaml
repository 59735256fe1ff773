# The data set's name in a model's metadata. null uses its layout, such as "a manifest".
name: null
# agedb, all_age_faces, appa_real, fairface, fgnet, morph, utkface, or plain for none. null detects it.
layout: null
# A multi-image landmark file (a UTKFace list, .tps or dlib XML), or a directory of landmark files.
# false ignores all landmark files, so that a landmarker predicts every face's.
landmarks: null
# pts, tem, ljson, tps or xml, for images that have landmark files in several formats.
landmark_format: null
# A label table to join to the images. null uses the one in the data directory; false uses none.
labels: null

# The heading of the column with each role. null matches the usual headings; false disables a role.
columns:
  image: null
  landmarks: null
  age: null
  gender: null
  subject: null
  id: null
  age_range: null
  birth_date: null
  photo_date: null
  split: null
  # Four headings: [left, top, right, bottom].
  box: null

# dmy or mdy, for dates such as 01/02/2024. null infers it from dates such as 31/01/2024.
date_order: null

# The sampling weight of each --data source's images in fine-tuning, such as [2.5,1]. null is 1 each.
weights: null

# The codes of the gender column, if they are not the usual words.
genders:
  female: null
  male: null

# Images outside these ages are excluded.
min_age: null
max_age: null

# Exclude and count invalid rows, instead of stopping.
skip_bad_rows: false

# The synthetic data set, which is used without --data.
synthetic:
  people: 40
  photos_per_person: 8
  seed: 0
