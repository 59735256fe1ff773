# Gender has its own appearance model, of the same kind as age's.
appearance:
  shape_components: ${oc.select:appearance.shape_components,null}
  texture_components: ${oc.select:appearance.texture_components,null}
  components: ${oc.select:appearance.components,null}
estimator:
  name: svm
  cost: 1.0
