"""Every sentence of docs/safety.md is listed here, by a phrase of it, with the tests that keep it true."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[3]

PROMISES = {
    "Every command to": ["test_no_actions_take_a_command_out_of_the_box_or_above_the_speed"],
    "a frozen or dead policy": [
        "test_the_bridge_holds_the_arm_while_the_command_is_frozen_and_leaves_at_most_the_lead_if_it_is_killed",
        "test_a_killed_server_stops_the_arm_and_what_was_finished_is_reported",
        "test_frozen_cameras_void_an_episode_and_ctrl_c_reports_those_that_were_finished",
    ],
    # Arming
    "A real arm needs a box": ["test_a_real_arm_needs_a_box_before_anything_is_connected_unless_it_is_a_dry_run"],
    "The bridge prints": ["test_the_tool_and_the_model_are_printed_and_another_tool_is_refused_with_advice_that_works"],
    "It refuses to arm": [
        "test_the_tool_and_the_model_are_printed_and_another_tool_is_refused_with_advice_that_works",
        "test_joints_that_only_the_other_model_can_reach_are_refused",
    ],
    "refused while there is a fault": ["test_arming_is_refused_during_a_fault_and_is_not_remembered"],
    "Arming only arms": ["test_arming_moves_neither_the_arm_nor_the_hand", "test_after_arming_the_reset_waits_for_go"],
    "By default only": ["test_only_a_rehearsal_hears_an_operator_on_the_network_by_default"],
    "anyone can say `stop`": ["test_by_default_the_network_can_stop_the_arm_and_do_nothing_else"],
    "Arming tares": [
        "test_the_limits_apply_after_the_tare",
        "test_a_measured_tare_stands_in_for_a_reading_that_is_far_from_it",
    ],
    "tares do not add up": ["test_a_contact_is_not_tared_and_tares_do_not_add_up"],
    # Commands
    "the earlier one wins": ["test_garbage_stalls_and_pushes_never_give_a_command_beyond_the_lead"],
    "before the operator first arms": [
        "test_arming_moves_neither_the_arm_nor_the_hand",
        "test_a_dry_run_sends_nothing_to_the_arm_the_hand_or_the_controller",
    ],
    "A command is a position": ["test_garbage_stalls_and_pushes_never_give_a_command_beyond_the_lead"],
    "if the bridge itself is killed": [
        "test_a_dead_bridge_leaves_at_most_the_lead_to_travel",
        "test_the_bridge_holds_the_arm_while_the_command_is_frozen_and_leaves_at_most_the_lead_if_it_is_killed",
    ],
    "from the same tick on": ["test_a_fault_holds_the_measured_pose_until_arming"],
    "Only arming ends a hold": ["test_a_fault_holds_the_measured_pose_until_arming"],
    "Commands keep to the box": ["test_wild_actions_on_irregular_ticks_keep_every_limit"],
    "can only come back": [
        "test_an_arm_outside_the_workspace_only_moves_back",
        "test_joints_outside_their_range_or_the_box_only_move_back",
    ],
    "Commands keep to the speed": ["test_wild_actions_on_irregular_ticks_keep_every_limit"],
    "They trail": ["test_the_command_waits_for_a_state_that_is_overdue_but_not_for_one_that_is_always_old"],
    "a joint that nears its stop": ["test_a_joint_near_its_stop_may_be_led_back_but_no_further"],
    "all joints stop together": ["test_joint_commands_stop_the_tool_at_the_box_and_can_leave_again"],
    "counts the actions": [
        "test_a_limit_that_scales_or_blocks_a_pose_is_counted",
        "test_a_limit_that_scales_or_blocks_the_joints_is_counted",
    ],
    "A joint velocity lasts": ["test_a_joint_velocity_lasts_for_one_and_a_half_actions"],
    "A change of": [
        "test_a_stiffer_spring_waits_until_the_command_is_back_on_the_tool",
        "test_a_change_of_stiffness_keeps_a_loaded_tool_at_its_height",
    ],
    # Holds
    "The stop key": ["test_a_hold_that_the_policy_or_a_person_brought_about_fails_the_episode"],
    "A reflex, also": [
        "test_a_reflex_that_is_told_of_only_after_the_state_fell_silent_fails_the_episode",
        "test_a_reflex_needs_recovery_and_then_arming",
    ],
    "Stale state or frames": ["test_a_hold_that_is_no_fault_of_the_policy_voids_the_episode"],
    "Finished episodes are kept": [
        "test_a_killed_server_stops_the_arm_and_what_was_finished_is_reported",
        "test_frozen_cameras_void_an_episode_and_ctrl_c_reports_those_that_were_finished",
        "test_the_bridge_holds_the_arm_while_the_command_is_frozen_and_leaves_at_most_the_lead_if_it_is_killed",
        "test_a_killed_learner_stops_the_arm_and_the_run_resumes",
        "test_an_action_that_is_not_finite_holds_the_arm_and_ends_the_run",
    ],
    "keeps the measured pose": [
        "test_a_fault_holds_the_measured_pose_until_arming",
        "test_an_episode_that_the_operator_ends_in_contact_stops_pressing",
    ],
    "goes with a tool": [
        "test_whatever_is_measured_a_hold_neither_passes_the_last_command_nor_goes_back_nor_moves_for_long",
        "test_a_hold_goes_with_the_tool_but_not_into_a_force",
    ],
    "within 200 ms": [
        "test_on_every_fault_the_command_rests_within_200_ms_and_the_tool_comes_back_under_3_mm",
        "test_the_other_faults_and_a_rest_brake_exactly_as_a_stop_does",
        "test_a_delay_or_a_load_does_not_make_the_tool_come_back",
        "test_joint_commands_stop_without_coming_back",
    ],
    "makes the command wait": ["test_the_command_waits_for_a_state_that_is_overdue_but_not_for_one_that_is_always_old"],
    "glides on": [
        "test_without_a_state_the_command_glides_at_most_8_mm_within_the_box_and_the_lead",
        "test_without_a_usable_state_the_command_freezes_until_one_comes",
    ],
    "ten more times": ["test_without_a_state_the_hold_falls_silent_and_then_takes_up_the_arm_where_it_is"],
    "works in any hold": ["test_recovery_is_tried_in_any_hold_though_the_state_is_silent"],
    "where it was guided": [
        "test_after_a_reflex_the_arm_stays_where_it_was_guided",
        "test_an_arm_that_was_guided_after_its_last_state_in_a_reflex_is_held_where_it_recovers",
        "test_an_arm_that_was_guided_while_no_controller_ran_is_armed_where_it_is",
    ],
    # Contact and loads
    "stops pressing": ["test_an_episode_that_ends_in_contact_stops_pressing_and_does_not_lunge"],
    "steady press": ["test_under_every_law_a_steady_press_ends_in_a_hold_and_not_in_a_reflex"],
    "Stiff ones reach": [
        "test_under_every_law_a_steady_press_ends_in_a_hold_and_not_in_a_reflex",
        "test_a_press_that_is_brief_or_slides_is_no_stall",
    ],
    "avoids that": ["test_under_serl_s_law_a_softer_spring_meets_a_wall_at_full_speed_without_a_reflex"],
    "A tap": ["test_a_tap_may_pass_but_not_a_force_that_lasts_or_is_large_or_that_the_command_presses_into"],
    "trips nothing": ["test_an_unknown_load_trips_nothing"],
    "does not step down": ["test_a_loaded_arm_sags_once_and_no_rest_hold_or_arming_lowers_it_further"],
    "does not sink": ["test_with_near_zero_actions_an_unknown_load_does_not_sink"],
    # The hand
    "One goal is under way": ["test_a_policy_that_changes_its_mind_during_a_stroke_gets_its_last_wish"],
    "three times in all": [
        "test_a_hand_that_refuses_is_tried_three_times_and_then_holds_the_arm",
        "test_a_goal_that_is_ignored_without_a_word_is_sent_again",
    ],
    "never told to grasp again": ["test_a_grasp_that_goes_wrong_on_an_object_is_reported_and_never_repeated"],
    "counts as closed": [
        "test_a_hand_that_is_found_half_closed_counts_as_holding_and_one_that_was_opened_by_hand_grasps_again"
    ],
    "opens the hand": ["test_a_held_object_is_neither_grasped_again_nor_dropped_by_a_rest_a_hold_or_arming"],
    "sends the hand nothing more": ["test_a_goal_under_way_finishes_in_a_hold_and_a_wish_that_waits_is_dropped"],
    # Keys. The table of keys is checked by test_the_manual_gives_every_shared_key_with_its_default.
    "A limit above the arm's own": ["test_a_limit_may_reach_the_arms_own_but_not_pass_it"],
    "drop a recipe's limits": [
        "test_choosing_another_robot_never_drops_a_recipes_limits",
        "test_a_bad_setting_is_refused_by_name",
    ],
}
NO_PROMISE = (
    *("No real arm has been tried", "This layer limits commands", "It is not certified", "names the tests"),
    *("Figures are", "has the times", "A load makes the arm sag", "Metres, radians"),
)


def sentences():
    """Each sentence, and each row of the table of holds, but for the section on what the layer does not do."""
    page = (ROOT / "docs" / "safety.md").read_text("utf-8")
    page = re.sub(r"## What it does not do.*?(?=\n## )", "", page, flags=re.S)
    page = re.sub(r"^(#|\| Cause|\| Key|\|---|\| `robot\.).*$", "", page, flags=re.M)
    rows = re.findall(r"^\|.*$", page, re.M)
    prose = " ".join(re.sub(r"^(\|.*$|- |\d\. )", "", page, flags=re.M).replace("**", "").split())
    return [*rows, *re.split(r"(?<=\.) ", prose)]


def test_every_sentence_has_tests_or_promises_nothing():
    phrases, found = [*PROMISES, *NO_PROMISE], sentences()
    assert [each for each in found if not any(phrase in each for phrase in phrases)] == []
    assert [phrase for phrase in phrases if sum(phrase in each for each in found) != 1] == []


def test_every_test_that_is_named_exists():
    source = "".join(path.read_text("utf-8") for path in (ROOT / "tests" / "robot").rglob("test_*.py"))
    assert {name for names in PROMISES.values() for name in names} <= set(re.findall(r"^def (\w+)", source, re.M))
