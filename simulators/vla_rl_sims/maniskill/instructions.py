"""What to do in each stock task that needs no download. ManiSkill gives these tasks no words of their own."""

INSTRUCTIONS = {
    "LiftPegUpright-v1": "stand the peg upright on the table",
    "PegInsertionSide-v1": "insert the orange end of the peg into the hole in the box",
    "PickCube-v1": "pick up the red cube and hold it at the goal",
    "PickCubeSO100-v1": "pick up the red cube and hold it at the goal",
    "PlaceSphere-v1": "put the blue ball in the bin",
    "PlugCharger-v1": "plug the charger into the socket",
    "PokeCube-v1": "poke the red cube onto the target with the peg",
    "PullCube-v1": "pull the blue cube onto the target",
    "PullCubeTool-v1": "pull the blue cube closer with the hook",
    "PushCube-v1": "push the blue cube onto the target",
    "PushT-v1": "push the red T onto the grey T",
    "RollBall-v1": "roll the blue ball to the target",
    "StackCube-v1": "stack the red cube on the green cube",
    "StackPyramid-v1": "put the red cube next to the green cube and stack the blue cube on both",
}
