# Kustomize does not know this reference, so an overlay's namePrefix would leave it dangling.
nameReference:
  - kind: ResourceClaimTemplate
    fieldSpecs:
      - kind: Job
        path: spec/template/spec/resourceClaims/resourceClaimTemplateName
